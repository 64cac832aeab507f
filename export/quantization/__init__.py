"""From fp32 to a reduced precision: calibration, smoothing, GPTQ and half precision."""
