"""From a problem to a plan: runners, lowerings, selection and the plan cache."""
