"""Adds 21 from each rank, through Open MPI's own library."""

import ctypes
import socket

mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
mpi.MPI_Init(None, None)
names = "ompi_mpi_int", "ompi_mpi_op_sum", "ompi_mpi_comm_world"
handles = [ctypes.byref(ctypes.c_char.in_dll(mpi, name)) for name in names]
own, total = ctypes.c_int(21), ctypes.c_int()
mpi.MPI_Allreduce(ctypes.byref(own), ctypes.byref(total), 1, *handles)
print(f"{socket.gethostname()} has {total.value}")
mpi.MPI_Finalize()
