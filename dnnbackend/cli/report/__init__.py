"""The results of a replay, and the forms that they are written in."""
