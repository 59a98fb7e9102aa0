"""The process that queues calls and supervises workers. It never unpickles and never loads CUDA."""
