from tests.frameworks import no_simulated_fault, place  # noqa: F401
