from gpupool.cli.main import main

main(prog_name="gpupool")
