from stuckat.cli.main import main

main(prog_name="stuckat")
