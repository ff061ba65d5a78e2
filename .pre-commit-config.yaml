repos:
  - repo: local
    hooks:
      - id: format
        name: format
        entry: ./dev format
        language: system
        types_or: [c++, python, pyi]
