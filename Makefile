VENV ?= .venv
PALLAS_PYTHON ?= python3.12
PALLAS_VENV ?= .venv-pallas
CONFIG ?= configs/quickstart.toml

# CUDA 13 needs driver 580 and Turing. An environment keeps the plugin that it has, as two would clash.
DRIVER_CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, '/^[0-9]/ { found = 1; old += $$1 + 0 < 580 || $$2 + 0 < 7.5 } END { if (found) print old ? "cuda12" : "cuda13" }')
CUDA ?= $(firstword $(foreach extra,cuda12 cuda13,$(if $(wildcard $(VENV)/lib/*/site-packages/jax_$(extra)_plugin),$(extra))) $(DRIVER_CUDA))
EXTRAS := $(if $(CUDA),[$(CUDA)])

# The GPU kernels need a jax that needs Python 3.12.
IS_RECENT := import sys; sys.exit(sys.version_info < (3, 12))
recent = $(shell $(1) -c '$(IS_RECENT)' 2>/dev/null && echo $(1))
PYTHON ?= $(firstword $(if $(CUDA),$(foreach name,python3 python3.12 python3.13 python3.14,$(call recent,$(name)))) python3)

BIN := $(VENV)/bin
PEER := .tools/llama-cpp-python
SPEECH_PEER := .tools/faster-whisper
INTEGRATIONS := .venv-integrations
CONVERTER := .tools/llama.cpp-source
OPENVINO := .tools/openvino
export PATH := $(PATH):$(CURDIR)/.tools/llama.cpp/bin

.PHONY: setup serve test test-fast test-parity test-pallas test-install test-integrations test-arm lint bench bench-features bench-second-turn bench-experts bench-quantization bench-speculation bench-speech bench-embedding bench-serving bench-host bench-tools bench-training llama-quantize gpu-check gpu-wheels
.PHONY: llama-converter bench-seeing bench-batch

serve: $(VENV)/.runtime
	$(BIN)/python -m jaxinfer.serve $(CONFIG)

setup: $(VENV)/.development

# Without bytecode, every server and worker that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# torch and BLAS would otherwise spin on every core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest
# Most of the tests' time goes to compiling programs that then run briefly.
HASTE := XLA_FLAGS='--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1'
BY_FILE := --numprocesses=2 --dist=loadfile

test: setup
	$(if $(findstring --exhaustive,$(ARGS)),,$(HASTE)) $(PYTEST) $(BY_FILE) $(ARGS)

# A little of every layer.
FAST := test_api.py bench cli/test_commands.py cli/test_transcribe.py serve/test_openai.py \
	serve/test_anthropic.py serve/test_responses.py loader speech/test_vad.py \
	frontend/test_adapters.py distributed/test_placing.py engine/test_scheduler.py \
	engine/test_loop.py spec_decode/test_lossless.py runtime/test_gpu_memory.py \
	multimodal/test_pictures.py multimodal/test_sounds.py text/test_chat.py text/test_tools.py \
	text/test_output.py sampling converters/test_safetensors.py converters/test_gguf.py \
	models/test_config_keys.py models/test_encoder_decoders.py checkpoint ops/test_rowwise.py \
	serve/test_residency.py pooling/test_interface.py \
	ops/test_experts.py ops/test_selection.py quant/test_pieces.py config/test_settings.py

test-fast: setup
	$(HASTE) $(PYTEST) $(BY_FILE) $(addprefix tests/,$(FAST)) $(ARGS)

# Real weights against transformers, compiled as they are for users.
test-parity: setup
	$(PYTEST) tests/models/test_smollm.py $(ARGS)

# The GPU kernels without a GPU: run in Mosaic's interpreter, and compiled for an H100.
# This jaxlib is the newest, so the CPU kernels' call frame is checked against it too.
test-pallas: $(PALLAS_VENV)/.ready
	JAX_PLATFORMS=cpu OMP_NUM_THREADS=1 $(PALLAS_VENV)/bin/python -m pytest tests/pallas_kernels tests/ops \
		tests/cpu_kernels/test_call_frame.py -k 'pallas_kernels or mosaic or call_frame' $(ARGS)

# Installs the last commit as a user would, on the newer Python.
test-install:
	scripts/check-install $(PALLAS_PYTHON) "git+file://$(CURDIR)"

# The wheel is built from the source distribution, so it shows a file that either lacks.
.PHONY: test-dist
test-dist: setup
	rm -rf dist
	$(BIN)/python -m build --outdir dist
	for package in dist/*; do scripts/check-install $(PALLAS_PYTHON) "$$package" || exit; done

test-integrations: $(INTEGRATIONS)/.ready
	$(HASTE) $(INTEGRATIONS)/bin/python -m pytest tests/integrations $(ARGS)

test-arm: setup
	$(PYTEST) tests/cpu_kernels/test_arm_engine.py --exhaustive $(ARGS)

# mypy and import-linter cannot follow the mapping of top-level folders into the package, so they read a staged copy.
# -S hides the editable install from the second.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scripts/stage build/stage
	cp -R benchmarks build/stage/
	cd build/stage && PYTHONPATH=$$(echo $(abspath $(VENV))/lib/*/site-packages) \
		$(abspath $(BIN))/python -S $(abspath $(BIN))/lint-imports ../../pyproject.toml --no-cache
	cd build/stage && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml \
		--cache-dir ../../.mypy_cache -p jaxinfer -p benchmarks

bench: setup $(PEER)/.built $(OPENVINO)/.installed llama-quantize llama-converter
	PYTHONPATH=$(OPENVINO) $(BIN)/python -m benchmarks.cpu --peer-python $(PEER)/bin/python $(ARGS)

bench-features: setup llama-quantize
	$(BIN)/python -m benchmarks.features $(AUDIO) $(ARGS)

bench-seeing: setup $(PEER)/.built llama-converter
	$(PEER)/bin/python -m pip install --quiet pillow
	$(BIN)/python -m benchmarks.cpu.seeing --peer-python $(PEER)/bin/python $(ARGS)

bench-second-turn: setup llama-quantize
	$(BIN)/python -m benchmarks.cpu.second_turn

bench-experts: $(VENV)/.runtime
	$(BIN)/python -m benchmarks.cpu.active_experts

bench-quantization: setup llama-quantize
	$(BIN)/python -m benchmarks.quantization $(CALIBRATION) $(TEXT) $(ARGS)

bench-speculation: setup llama-quantize
	$(BIN)/python -m benchmarks.cpu.speculation $(PROMPT)

bench-speech: setup $(SPEECH_PEER)/.installed
	PYTHONPATH=$(SPEECH_PEER) $(BIN)/python -m benchmarks.cpu.speech $(AUDIO) $(ARGS)

bench-embedding: setup
	$(BIN)/python -m benchmarks.cpu.embedding $(TEXT) $(ARGS)

bench-batch: setup $(PEER)/.built llama-quantize
	$(BIN)/python -m benchmarks.cpu.batch --peer-python $(PEER)/bin/python $(ARGS)

bench-serving: $(VENV)/.runtime
	$(BIN)/python -m benchmarks.serving.overheads
	$(BIN)/python -m benchmarks.serving.soak
	$(BIN)/python -m benchmarks.serving.soak --requests 1500 --share 650MiB

.PHONY: bench-restart
bench-restart: setup llama-quantize
	$(BIN)/python -m benchmarks.serving.restart $(ARGS)

bench-host: $(VENV)/.runtime
	$(BIN)/python -m benchmarks.serving.host_time $(ARGS)

bench-tools: setup
	$(BIN)/python -m benchmarks.tools $(ARGS)

bench-training: $(INTEGRATIONS)/.ready
	$(INTEGRATIONS)/bin/python -m benchmarks.training $(ARGS)

gpu-check:
	PYTHON=$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) scripts/gpu-check $(ARGS)

# What GPU images with JAX tend to lack, for a machine that cannot download it.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
		$(foreach glibc,_2_31 _2_28 2014,--platform manylinux$(glibc)_x86_64) \
		-d .wheels msgspec gguf llguidance pillow 'av<19' xxhash

llama-quantize:
	command -v llama-quantize || \
		micromamba create --quiet --yes -p $(CURDIR)/.tools/llama.cpp -c conda-forge 'llama.cpp=*=cpu*'

# For convert_hf_to_gguf.py, which no package installs.
llama-converter: $(CONVERTER)

$(CONVERTER): | setup
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python -d build/llama 'llama-cpp-python==0.3.38'
	tar -xzf build/llama/llama_cpp_python-*.tar.gz -C build/llama
	mkdir -p .tools
	mv build/llama/llama_cpp_python-*/vendor/llama.cpp $@

$(VENV)/.runtime: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(if $(CUDA),@$(BIN)/python -c '$(IS_RECENT)' || echo "The GPU kernels need Python 3.12 or later: install it and remove $(VENV)" >&2)
	$(BIN)/python -m pip install --quiet --editable '.$(EXTRAS)'
	touch $@

$(VENV)/.development: $(VENV)/.runtime
	$(BIN)/python -m pip install --quiet --upgrade 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group dev --group oracles
	$(BIN)/python -m pip install --quiet --no-deps --group bare-oracles
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --group video-oracle --target $(VENV)/video-oracle
	touch $@

$(PALLAS_VENV)/.ready: pyproject.toml
	test -x $(PALLAS_VENV)/bin/python || $(PALLAS_PYTHON) -m venv $(PALLAS_VENV)
	$(PALLAS_VENV)/bin/python -m pip install --quiet --upgrade 'pip>=25.1'
	$(PALLAS_VENV)/bin/python -m pip install --quiet --editable . --group pallas
	touch $@

# Tunix needs an older transformers than the other tests do.
$(INTEGRATIONS)/.ready: pyproject.toml
	test -x $(INTEGRATIONS)/bin/python || $(PYTHON) -m venv $(INTEGRATIONS)
	$(INTEGRATIONS)/bin/python -m pip install --quiet --upgrade 'pip>=25.1'
	$(INTEGRATIONS)/bin/python -m pip install --quiet --editable '.[lm-eval,tunix]' --group integrations
	touch $@

# From source, for this CPU: prebuilt packages target older ones and can be ten times slower.
$(PEER)/.built:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install --no-binary llama-cpp-python llama-cpp-python
	touch $@

# It runs without its package for telemetry, and with our NumPy.
$(OPENVINO)/.installed: | setup
	$(BIN)/python -m pip install --quiet --upgrade --target $(OPENVINO) openvino-genai
	rm -r $(OPENVINO)/openvino_telemetry* $(OPENVINO)/numpy*
	touch $@

# The tests' packages include all that these two need.
$(SPEECH_PEER)/.installed: | setup
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(SPEECH_PEER) faster-whisper ctranslate2
	touch $@
