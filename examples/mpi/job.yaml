name: mpi
kind: batch
launch: head
command: mpirun python pi.py
nodes: 2
gpus_per_node: 2 # mpirun starts one rank for each.
requirements: ["mpi4py>=4.1"] # The node or the image must have Open MPI itself.
max_runtime: 10m
