from packing.cli import main

main()
