from attn_export.cli import main

main()
