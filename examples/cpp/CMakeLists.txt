# A project of its own, which uses an installed Embertier. See docs/install.md.
cmake_minimum_required(VERSION 3.25)
project(train_cpp LANGUAGES CXX)

find_package(embertier 0.1 REQUIRED)

add_executable(train train.cc)
target_link_libraries(train PRIVATE embertier::embertier)

add_executable(collection collection.cc)
target_link_libraries(collection PRIVATE embertier::embertier)
