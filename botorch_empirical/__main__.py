from botorch_empirical.cli import main

main()
