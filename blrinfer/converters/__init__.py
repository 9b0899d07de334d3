"""From a dense model to a compressed one: calibrate, survey, allocate, fit, recover."""
