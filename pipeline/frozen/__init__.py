"""The frozen models: depth backbones, text encoders and captioners. Each module imports its libraries on first use."""
