"""What a Hugging Face checkpoint holds, and where. No torch, so that planning stays quick."""
