"""Speed and accuracy beside the fastest peer, in one run. Needs a GPU and the `bench` extra."""
