from grlora.cli import main

main()
