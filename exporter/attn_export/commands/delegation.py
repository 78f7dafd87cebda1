"""Child process of `inspect`: load `FILE` in LiteRT, and print which operators XNNPACK leaves."""

import json
import sys
from collections import Counter
from pathlib import Path

if __name__ == "__main__":
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=Path(sys.argv[1]).read_bytes())
    interpreter.allocate_tensors()
    # The list has the original nodes and then the DELEGATE nodes, so a tensor's last producer is what runs.
    nodes = interpreter._get_ops_details()
    producers = {int(tensor): node for node in nodes for tensor in node["outputs"]}
    waiting, running = [output["index"] for output in interpreter.get_output_details()], {}
    while waiting:
        node = producers.get(int(waiting.pop()))
        if node and node["index"] not in running:
            running[node["index"]] = node["op_name"]
            waiting += list(node["inputs"])
    left = Counter(name for name in running.values() if name != "DELEGATE")
    total = sum(node["op_name"] != "DELEGATE" for node in nodes)
    print(json.dumps({"operators": total, "taken": total - left.total(), "left": left}))
