# make engine CONFIG=configs/swin.yaml [BACKEND=cuda] [SET="precision=bf16 dims.batch=8"] [BUNDLE=build/swin]
# make doctor | test | lint | sanitize | schema
# make bench [ONLY=swin-t/b32] [WEIGHTS=swin_tiny.safetensors]
#
# If PYTHON already has what a target needs, it is used as it is, with no network. Otherwise .venv is set up.
PYTHON ?= python3
CONFIG ?= configs/swin.yaml

quote = '$(subst ','\'',$(1))'
with = python="$$($(PYTHON) scripts/bootstrap.py $(1))" && "$$python"
assignments = $(foreach item,$(if $(BACKEND),backend=$(BACKEND)) $(value SET),--set $(call quote,$(item)))

.PHONY: engine validate compile build verify profile doctor schema test lint sanitize bench clean

engine validate compile build verify profile:
	@$(call with) -m pipeline $@ $(call quote,$(value CONFIG)) $(assignments) $(if $(BUNDLE),--out $(call quote,$(value BUNDLE)))

doctor:
	@$(call with) -m pipeline doctor

schema:
	@$(call with) -m pipeline schema > configs/.schema.json && mv configs/.schema.json configs/schema.json

test:
	@$(call with,test) -m pytest -n auto --dist worksteal $(ARGS)

lint:
	@$(call with,lint) -m ruff check . && "$$python" -m ruff format --check . && "$$python" -m mypy && \
	  "$$(dirname "$$python")/lint-imports" --no-cache && \
	  git ls-files -z '*.cu' '*.cuh' '*.h' '*.c' '*.cpp' | xargs -0 "$$(dirname "$$python")/clang-format" --dry-run -Werror

# The first run compiles the plugins, which the sanitizer would slow down. racecheck reports hazards inside cuBLASLt's
# own kernels (nvjet). Runs that exclude those by name have crashed, so they are dropped from its log instead.
sanitized = -m pytest -q -m 'gpu and not large' tests/ops tests/passes --hypothesis-profile=brief $(ARGS)
sanitizer = compute-sanitizer --report-api-errors no --print-limit 0 --launch-timeout 0
sanitize:
	@mkdir -p build && $(call with,test) $(sanitized) && \
	  $(sanitizer) --tool memcheck --error-exitcode 1 "$$python" $(sanitized) && \
	  $(sanitizer) --tool racecheck --log-file build/racecheck.log "$$python" $(sanitized) && \
	  ! grep -E 'Race reported|access at|Error' build/racecheck.log | grep -v 'access at nvjet'

bench:
	@$(call with,bench) -m benchmarks --only $(call quote,$(ONLY)) $(if $(WEIGHTS),--weights $(call quote,$(value WEIGHTS)))

clean:
	rm -rf build
