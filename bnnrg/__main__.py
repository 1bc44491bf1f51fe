from bnnrg.cli import main

main()
