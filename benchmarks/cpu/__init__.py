"""jaxinfer against llama.cpp and onnxruntime-genai on this CPU. `make bench` runs it."""
