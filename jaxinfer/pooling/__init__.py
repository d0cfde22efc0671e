"""Embedding, reranking and classifying: from texts to vectors and scores."""
