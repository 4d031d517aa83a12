"""From a frame and a box to the network's crops."""
