"""validate, compile, build, verify and profile. Each takes the result of the one before; `flow` runs them."""
