"""Changes one tensor of a checkpoint on disk."""

from safetensors.torch import load_file, save_file


def edit_tensor(folder, name, change):
    """`change` alters the tensor in place. Its file keeps its name and its size."""
    [(path, tensors)] = [(path, found) for path in folder.glob("*.safetensors") if name in (found := load_file(path))]
    tensors[name] = tensors[name].clone()
    change(tensors[name])
    save_file(tensors, folder / "draft", metadata={"format": "pt"})
    (folder / "draft").replace(path)
