"""What tests share: tiny models and their reference logits. Nothing here imports weightcast."""
