from fastpipe.loaders.samplers import is_accelerates as is_accelerates
