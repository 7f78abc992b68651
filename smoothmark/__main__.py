from smoothmark.cli import main

main()
