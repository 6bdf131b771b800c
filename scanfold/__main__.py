from scanfold.cli import main

main(prog_name="scanfold")
