"""Tiny networks of our own under the names of DeepFilterNet3's files, in which each feature reaches the audio."""

import onnx

_NETWORKS = {
    "enc.onnx": """(float[1,32] feat_erb, float[1,2,96] feat_spec) => (float[1,32] emb, float[1,2,96] c0) {
        emb = Neg(feat_erb)  c0 = Tanh(feat_spec) }""",
    "erb_dec.onnx": "(float[1,32] emb) => (float[1,32] m) { m = Sigmoid(emb) }",
    "df_dec.onnx": """(float[1,2,96] c0) => (float[1,96,10] coefs)
        <float[2,10] mix = {0.1, -0.2, 0.3, 0.4, 0.5, -0.6, 0.7, 0.8, -0.9, 1, 0.5, 0.4, -0.3, 0.2, 0.1, 0.9, 0.8, -0.7,
                            0.6, -0.5}> {
        bins = Transpose<perm = [0, 2, 1]>(c0)  coefs = MatMul(bins, mix) }""",
}
STAND_IN_NETWORKS = {
    name: onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}').SerializeToString()
    for name, text in _NETWORKS.items()
}
