"""What runs a graph on one device, and that device's memory."""
