"""One of two hosts whose records and checks differ. It prints its choices. A test runs this."""

import sys
import warnings

import jax

from numfmt.ops.backends.weight_kernels import Quantized
from numfmt.ops.gpu import admission, first_use, processes, tuning_record


def main(port, index):
    jax.distributed.initialize(f"localhost:{port}", 2, index, cluster_detection_method="deactivate")
    warnings.simplefilter("ignore")
    tuning_record.why_no_kernels = lambda: None
    failing = ("nf4", "fp8") if index else ()
    first_use._in_a_child = lambda kernel, _: "wrong result" if kernel.name in failing else None

    def choose(kind):
        try:
            answer = admission.consult(Quantized(kind), (1, 64, 64), "pallas", asked=False)
        except RuntimeError as error:
            answer = str(error)
        print(">", answer, getattr(answer, "_config", ""), flush=True)

    def in_order(kind):
        """The second process comes only once the first has chosen."""
        if index == 0:
            choose(kind)
        processes.all_offered(kind, None, 60)
        if index == 1:
            choose(kind)

    if index == 0:
        shape = {"rows": 1, "inputs": 64, "outputs": 64}
        verdict = {"config": {"stages": 7}, "enabled": True, "kernel_us": 1, "xla_us": 2}
        tuning_record.save({"cases": [{"kernel": "int4"} | shape | verdict]})
    in_order("int4")
    choose("int8")
    choose("nf4")
    first_use._SECONDS = first_use._PATIENCE = 0
    in_order("fp8")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
