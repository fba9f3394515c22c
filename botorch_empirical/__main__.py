from botorch_empirical.cli import script

script()
