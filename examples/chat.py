"""Talk with a language model. An empty line ends the talk.

Usage: python examples/chat.py BUNDLE

BUNDLE comes from: attn-export tflite HuggingFaceTB/SmolLM2-135M-Instruct --int8
"""

import sys

import attn_runtime


def main(bundle: str) -> None:
    model = attn_runtime.load(bundle)
    messages = []
    print("> ", end="", flush=True)
    while question := sys.stdin.readline().strip():
        messages.append({"role": "user", "content": question})
        try:
            writing = model.generate(messages, max_tokens=200, temperature=0.3, top_p=0.9)
        except attn_runtime.AttnError as error:  # such as a talk that has outgrown the context
            sys.exit(f"error: {error}")
        reply = ""
        for piece in writing:
            print(piece, end="", flush=True)
            reply += piece
        messages.append({"role": "assistant", "content": reply})
        print("\n> ", end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
