"""ONNX decoders, towers and speech models, in the folders of onnxruntime-genai and Optimum."""
