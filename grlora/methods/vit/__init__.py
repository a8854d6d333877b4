"""Methods that learn new classes on a pre-trained ViT."""
