"""The stages: validate, compile, build, verify and profile. Each takes the last one's result; `flow` runs them."""
