#!/bin/sh
# Runs the nvcc that the link `real_nvcc` names, and keeps what it says in the file `said`.
"$(readlink real_nvcc)" "$@" 2>said || ! cat said
