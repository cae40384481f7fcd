"""A fitted encoder as an ONNX model of standard operators, alone (`model.py`) or within skl2onnx's (`pipeline.py`)."""
