from mdha.cli import main

main()
