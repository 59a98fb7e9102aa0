"""How gpupool's processes start and talk: messages, sockets and the journal. It needs no NumPy."""
