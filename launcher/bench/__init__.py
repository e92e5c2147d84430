"""`disagg bench`: how fast is a server, and which split of the GPUs is fastest?"""
