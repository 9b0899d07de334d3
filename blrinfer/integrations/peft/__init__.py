"""LoRA through peft, with adapters in the dense model's shapes and order of neurons."""
