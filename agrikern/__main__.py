from agrikern.cli import main

main()
