"""Talk with a language model. An empty line ends the talk.

Usage: python examples/chat.py BUNDLE

BUNDLE comes from: attn-export tflite HuggingFaceTB/SmolLM2-135M-Instruct --int8
"""

import sys

import attn_runtime

REPLY_TOKENS = 200


def main(bundle: str) -> None:
    model = attn_runtime.load(bundle)
    room = model.signature.lengths[-1] - REPLY_TOKENS
    messages: list[dict[str, str]] = []
    print("> ", end="", flush=True)
    while question := sys.stdin.readline().strip():
        messages.append({"role": "user", "content": question})
        while model.count_tokens(messages) > room and messages[1:]:
            del messages[:2]  # the oldest question and its answer
        try:
            writing = model.generate(
                messages, max_tokens=REPLY_TOKENS, temperature=0.3, repetition_penalty=1.1
            )
        except attn_runtime.AttnError as error:  # such as one question that is longer than the context
            sys.exit(f"error: {error}")
        reply = ""
        for piece in writing:
            print(piece, end="", flush=True)
            reply += piece
        messages.append({"role": "assistant", "content": reply})
        print("\n> ", end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
