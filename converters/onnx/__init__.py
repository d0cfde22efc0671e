"""ONNX decoders, as onnxruntime-genai's model builder and Optimum write them."""
