from netcarve.cli import main

main()
