import sys

from jaxinfer.cli import main

main(["serve", *sys.argv[1:]])
