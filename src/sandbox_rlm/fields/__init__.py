"""Types for the fields of a signature."""
