"""What the gate and calibration feed a model."""
