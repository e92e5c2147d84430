"""`disagg accuracy`: does a deployment answer correctly, and from KV that was really transferred?"""
