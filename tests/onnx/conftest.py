from tests.onnx.validation import check_every_import

check_every_import()
