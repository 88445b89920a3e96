add_executable(train_randla train_randla.cpp)
ebbtide_configure(train_randla)
target_link_libraries(train_randla PRIVATE Ebbtide::torch)

add_test(NAME Examples.TrainRandla COMMAND train_randla)
set_tests_properties(Examples.TrainRandla PROPERTIES
  PASS_REGULAR_EXPRESSION "step 3: loss [0-9.]+, peak [0-9.]+ [MG]iB, [1-9][0-9]* ops recomputed")
