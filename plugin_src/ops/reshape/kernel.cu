// The result aliases the input, so there is nothing left to do.
void launch(const Call&) {}
