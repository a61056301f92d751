precision: int8
impl: native
dims: {n: {min: 1, opt: 2, max: 6}}
calibration: {file: imported.json}
onnx: model.onnx
